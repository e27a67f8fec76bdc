"""A reader for each way of storing rows. `tables.read_rows` chooses among them."""
