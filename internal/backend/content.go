package backend

import "context"

// Content is what a feature knows of the data that a backend holds. That is a fact about
// the backend, so a feature of one ring may give it to the backends of any other.
type Content interface {
	// IsOutdated reports whether the backend would give wrong answers. It takes no lock.
	IsOutdated() bool
	// Update tries to bring it up to date, and waits for that. After an error, the backend must not get the request.
	Update(context.Context) error
}

// SetContent takes nil if nothing is known.
func (b *Backend) SetContent(c Content) {
	if c == nil {
		b.content.Store(nil)
	} else {
		b.content.Store(&c)
	}
}

// Content returns nil if nothing is known.
func (b *Backend) Content() Content {
	if c := b.content.Load(); c != nil {
		return *c
	}
	return nil
}

// IsOutdated reports whether the backend's content is known to be out of date.
func (b *Backend) IsOutdated() bool {
	c := b.content.Load()
	return c != nil && (*c).IsOutdated()
}

// UpdateContent is for a request that goes to a backend which may be outdated, as when there is no other.
func (b *Backend) UpdateContent(ctx context.Context) error {
	if c := b.Content(); c != nil {
		return c.Update(ctx)
	}
	return nil
}

// IsCurrent reports whether the backend, which Caddy knows as u, is up and not outdated.
func (b *Backend) IsCurrent(u Upstream) bool { return !b.IsAway(u) && !b.IsOutdated() }
