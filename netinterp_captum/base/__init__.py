"""What every other part may use: errors, atomic files, processes, tensors."""
