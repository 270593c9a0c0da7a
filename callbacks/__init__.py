"""Callbacks for the stock Lightning Trainer."""
