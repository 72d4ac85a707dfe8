"""What generated modules call besides rules and regions: data binding, checks, loops and results."""
