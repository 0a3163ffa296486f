"""Text, from chats to tokens and back."""
