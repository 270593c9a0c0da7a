"""Loading a base model and finding its parts."""
