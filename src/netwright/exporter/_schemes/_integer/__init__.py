"""The schemes that compute in 8-bit integers."""
