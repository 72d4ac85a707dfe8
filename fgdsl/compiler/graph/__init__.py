"""From typed statements to a plated Forney graph."""
