"""The networks behind `protocol.Model`: the user's own, or its fused form."""
