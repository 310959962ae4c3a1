"""What the tests share. It needs NumPy and ml_dtypes; a framework is imported only by its own adapter."""
