"""Who is calling, what they ask for, and which model that names."""
