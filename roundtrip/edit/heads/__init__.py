"""What `replace_head` needs to know of classes: their channels, their number and their labels."""
