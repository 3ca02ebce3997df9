//! `ranq pool verify`, on hosts.
