"""From the graph and a query to messages in order."""
