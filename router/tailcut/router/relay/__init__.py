"""One worker's reply on its way to the client, and what is kept so that another worker can continue it."""
