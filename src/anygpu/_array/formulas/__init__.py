"""Mathematical functions of single values, in the kernel language."""
