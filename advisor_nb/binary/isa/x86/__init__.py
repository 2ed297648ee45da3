"""The x86-64 back end, on iced-x86."""
