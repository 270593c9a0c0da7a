"""The trained layers that are added to a frozen base."""
