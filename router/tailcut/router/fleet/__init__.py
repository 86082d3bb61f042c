"""Finding workers, their health, and what each serves. It tells the rest of the router by `events`."""
