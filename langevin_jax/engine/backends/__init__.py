"""The implementations that execute steps on a device."""
