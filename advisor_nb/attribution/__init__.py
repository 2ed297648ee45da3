"""From a Recording to the result Dataset, as a pure function."""
