"""Row formats: which columns a row has, and how they become chats or plain text."""
