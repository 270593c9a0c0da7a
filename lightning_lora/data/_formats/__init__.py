"""From rows to chats or plain text."""
