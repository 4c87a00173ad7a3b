"""`StanceModel`, its serialization, and batch prediction over a table."""
