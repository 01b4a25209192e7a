"""Which images to label next, and the table and the page on which a person labels them."""
