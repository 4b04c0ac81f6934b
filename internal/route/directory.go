package route

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/discovery"
)

// Directory is the DNS names behind a pool.
type Directory interface {
	// LookUpSince has those looked up whose last look-up began before a time. It returns one
	// that is worth waiting for, if there is any. When that is done, the pool has its answer.
	LookUpSince(since time.Time) discovery.Pending
	// UnresolvedSince returns when a name that has never had an address was first looked up, or the zero time.
	UnresolvedSince() time.Time
}

// AwaitLookUp returns once a directory's names have been looked up since a time, or DNS has proved slow.
// It reports whether it has waited, after which there may be a later snapshot. d may be nil.
func AwaitLookUp(ctx context.Context, d Directory, since time.Time) (waited bool) {
	for d != nil {
		pending := d.LookUpSince(since)
		if pending.Done == nil || !Sleep(ctx, pending.Until, pending.Done, nil, nil) {
			break
		}
		waited = true
	}
	return waited
}

var (
	errRefuses  = errors.New("connection refused")
	errUnlisted = errors.New("DNS does not list the address any more")
)

// listingLimit covers a port check, the pause before a look-up, and the look-up.
const listingLimit = backend.PortCheckLimit + discovery.Gap

// AwaitListing returns an error if nothing may be sent to a backend. An IP address that has refused may belong to another
// program when it opens again, which must not get the users' cookies. So DNS has to list it once more first.
func (p *Pool) AwaitListing(ctx context.Context, b *backend.Backend, address string) error {
	if awaits, _ := b.AwaitsListing(); !awaits || p.Directory == nil {
		return nil
	}
	if err := p.awaitListing(ctx, b, address); err != nil {
		return fmt.Errorf("dial %s: %w", address, err)
	}
	return nil
}

func (p *Pool) awaitListing(ctx context.Context, b *backend.Backend, address string) error {
	began := time.Now()
	deadline := began.Add(listingLimit)
	b.CheckPort(p.Dialer(address))
	for time.Now().Before(deadline) {
		p = p.newestOfAnyKind()
		trouble := b.Trouble(0)
		awaits, opened := b.AwaitsListing()
		_, isListed := p.Table.MemberAt(address)
		hasRefused := opened.IsZero() && !trouble.PortCheckedAt.Before(began)
		switch {
		case !awaits:
			return nil
		case !isListed, p.Directory == nil:
			return errUnlisted
		case hasRefused && time.Since(began) >= backend.PortCheckLimit:
			return os.ErrDeadlineExceeded
		case hasRefused && b.Has(backend.Kept):
			return errUnlisted
		case hasRefused:
			return errRefuses
		case !opened.IsZero():
			p.Directory.LookUpSince(opened)
		}
		if !Sleep(ctx, deadline, trouble.Changed, p.Replaced(), nil) {
			return ctx.Err()
		}
	}
	return os.ErrDeadlineExceeded
}
