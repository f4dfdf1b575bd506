"""`pgdurable demo`: a shop fulfils its orders while its worker is killed and Redis is flushed."""
