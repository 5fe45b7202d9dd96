"""From files to token ids: read rows, recognise layouts, render chats, and order the result."""
