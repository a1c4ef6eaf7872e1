"""The HTTP server. `uploads.py` turns bytes into an answer, `app.py` speaks HTTP, and `listener.py` has the socket."""
