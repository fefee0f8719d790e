"""Worker processes for run-mode candidates, and the kernel sandbox around them."""
