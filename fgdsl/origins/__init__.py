"""What stands behind a posterior, by which it draws and predicts: a `run`, one on partitions, or a `forecast`."""
