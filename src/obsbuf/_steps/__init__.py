"""What every source of steps shares: column names, reads, batches, mixtures and prefetching."""
