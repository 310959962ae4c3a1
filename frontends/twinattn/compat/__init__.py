"""Drop-ins for other libraries. Each module imports only the framework that it needs."""
