"""The Lark grammar of the `.fg` language."""
