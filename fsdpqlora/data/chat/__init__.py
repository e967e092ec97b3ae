"""Reads chats, and renders them through the chat template with their target tokens marked."""
