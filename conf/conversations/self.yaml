name: self
