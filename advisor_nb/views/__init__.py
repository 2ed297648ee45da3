"""Charts and tables. They read only the Dataset."""
