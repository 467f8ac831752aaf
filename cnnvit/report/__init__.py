"""What the report notebooks are given, and the page that is made of them."""
