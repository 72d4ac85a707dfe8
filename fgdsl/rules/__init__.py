"""Message rules, one module per kind of node. They map arrays to arrays and know nothing of the compiler."""
