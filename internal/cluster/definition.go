package cluster

import (
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// Definition is what a config says about one ring.
type Definition struct {
	// Name is empty if none was configured.
	Name string
	// Signature is equal for rings with the same options, upstreams and checks, and Source for the same dynamic source.
	Signature, Source string
	// Server and InNamedRoute order the rings of a config.
	Server       string
	InNamedRoute bool
	// Sites is from SiteNames. A ring that several proxies share has the sites of them all.
	Sites []string
	// Transport is equal for proxies that reach their backends in the same way.
	Transport string

	Placement placement.Spec
	// Its Counters are set when the ring joins a config.
	route.Config

	// Features set the rest of this block.
	features []Feature
	Stewards []Steward
	// Users is nil unless the ring keeps its keys.
	Users Users
	// DefaultName, if it is set, is the name of a ring that has none, whatever other rings there are.
	// With NamedBySite only the first such ring gets it, and the others are called after their sites.
	DefaultName string
	NamedBySite bool
	// Share is set if the ring, unless it has a name, shares one ledger with the others that have the same Share.
	Share Share
	// HiddenOptions has those that tell two rings apart and must not be shown, and so are not in the signature.
	HiddenOptions string
	// Linger is how long a backend that has left keeps its users.
	Linger time.Duration
	// IssuesAllKeys is set if the ring makes up every key itself, so that no key looks like a hash from the log.
	IssuesAllKeys bool

	// Static and Upstreams are nil unless the pool is listed in the config.
	Static    *placement.Table
	Upstreams []backend.Upstream
	// Ordered is set if pools that are not static still come in a meaningful order.
	Ordered bool
	// Scope is the placeholders that tell one dynamic pool from another, or "" if there is only one.
	Scope string
	// Refresh is how long a dynamic source's answer is used.
	Refresh time.Duration
	// DNS is nil unless the ring looks its pool up itself.
	DNS *DNS

	// Retired reports whether the config has been cancelled, which wipes Caddy's passive failures.
	Retired func() bool

	// Cautions are warnings about the config itself. The causes are the likely ones if nearly all requests have no key, or one key,
	// and are empty if that is no cause for a warning.
	Cautions                []string
	NoKeyCause, OneKeyCause string

	Logger *zap.Logger
	Emit   func(ring string, t report.Transition)
}

// Revision is a Definition in one config, tied to the Cluster that it revises.
type Revision struct {
	Definition
	// Name is the configured name or a generated one.
	Name string

	Stage *Stage
	// Label is set only for an unnamed ring that is named by its site. It is the name
	// of its first site, with a number if that site has several such rings.
	Label string
	// transports is nil unless the ring's proxies differ in theirs.
	transports transports
	// Predecessor is the revision that it follows, or nil. It is cleared once the stage is committed.
	Predecessor *Revision
	// These are set when the stage is bound, and never change.
	cluster *Cluster
	Group   *Group
	// bySource counts the requests that each key source has decided.
	bySource []*atomic.Uint64
	static   *View
	// discovered is the latest snapshot of a pool from DNS, unless its names have placeholders.
	discovered atomic.Pointer[Snapshot]
	log        *zap.Logger
}
