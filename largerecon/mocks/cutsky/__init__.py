"""Mock surveys from periodic boxes."""
