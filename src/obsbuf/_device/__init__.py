"""Device names, and moving arrays between devices. The only place that says `torch.cuda`."""
