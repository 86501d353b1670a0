"""The routes that store and search documents, and the step that answers a request of any protocol from them."""
