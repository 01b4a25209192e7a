"""Reports: one page that needs no network, from run folders alone."""
