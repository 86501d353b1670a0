"""One folder for each protocol. A protocol only translates: a body into a request, and events into a reply.

No protocol imports another. What several of them need belongs in `server/wire`.
"""
