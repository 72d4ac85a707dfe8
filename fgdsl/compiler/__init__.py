"""From model text to Python source. `driver` lists the stages."""
