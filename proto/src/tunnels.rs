//! A tunnel's messages are their bodies and nothing more.

use crate::v1::{TunnelInput, TunnelOutput, tunnel_input, tunnel_output};

impl From<tunnel_input::Body> for TunnelInput {
    fn from(body: tunnel_input::Body) -> Self {
        Self { body: Some(body) }
    }
}

impl From<tunnel_output::Body> for TunnelOutput {
    fn from(body: tunnel_output::Body) -> Self {
        Self { body: Some(body) }
    }
}
