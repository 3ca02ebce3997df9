//! Filters, and what the listings say.
