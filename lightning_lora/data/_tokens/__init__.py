"""From chats and text to cached token ids."""
