// Package report has the snapshots that rings give of themselves, and their wording. Their JSON is the admin API's.
package report

import (
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// MemberStates lists the values of Member.State.
var MemberStates = []string{"up", "slow_start", "erring", "unhealthy", "drained"}

// Status is a snapshot of a ring and one of its pools.
type Status struct {
	Name    string `json:"name"`
	Named   bool   `json:"named"`
	Dynamic bool   `json:"dynamic"`
	// Sites has the hosts of the sites that use the ring. A site without a host goes by its port, as in "port-8080".
	Sites []string `json:"sites,omitempty"`
	// Signature is equal for rings with the same options, upstreams and checks, and Source for those with the same dynamic source.
	Signature string         `json:"signature"`
	Source    string         `json:"source,omitempty"`
	Placement placement.Spec `json:"placement"`
	// BalanceFactor is 0 if the bound is off.
	BalanceFactor float64 `json:"balance_factor"`
	Headroom      int     `json:"headroom"`
	AutoHeadroom  bool    `json:"headroom_auto"`
	// Pools lists the pools of a dynamic name with placeholders, the most recently used first.
	Pools []string `json:"pools,omitempty"`
	Pool
	Requests    Requests     `json:"requests"`
	Sources     []Source     `json:"sources"`
	Transitions []Transition `json:"transitions"`
	// Moves has the last entries of the log about requests that left their backend.
	Moves []Move `json:"moves"`
	// Drains lists the drained addresses, with those that have left the pool for now.
	Drains   []string `json:"drains,omitempty"`
	Pins     *Pins    `json:"pins,omitempty"`
	Warnings []string `json:"warnings,omitempty"`
}

// Pool is a snapshot of one pool.
type Pool struct {
	ID          string `json:"pool,omitempty"`
	Fingerprint string `json:"fingerprint"`
	// Error says why the pool has no ring.
	Error     string      `json:"error,omitempty"`
	Members   []Member    `json:"members"`
	HotKeys   []HotKey    `json:"hot_keys"`
	Lingering []Lingering `json:"lingering,omitempty"`
	Versions  []Version   `json:"versions,omitempty"`
	// Names is nil unless the ring looks the pool up in DNS itself.
	Names []Name `json:"names,omitempty"`
	// Queue is nil without the prompt source.
	Queue *Queue `json:"queue,omitempty"`
}

// Name is a snapshot of one DNS name of a pool.
type Name struct {
	Name      string    `json:"name"`
	Addresses int       `json:"addresses"`
	AskedAt   time.Time `json:"asked_at"`
	// Error says why the last look-up found no address. Addresses then counts those of an earlier one, which are used until KeptUntil.
	Error     string    `json:"error,omitempty"`
	KeptUntil time.Time `json:"kept_until,omitzero"`
}

// Version is a snapshot of one version. The members that are in none make one without a name.
type Version struct {
	Name string `json:"name"`
	// Percent is the configured share, and Share the part of the keyspace that it has now.
	Percent *float64 `json:"percent,omitempty"`
	Share   float64  `json:"share"`
	// Members counts its backends, Up those of them that are on the ring, and Drained those that are drained.
	Members int `json:"members"`
	Up      int `json:"up"`
	Drained int `json:"drained"`
	// IsDrained is set if the whole version is.
	IsDrained bool `json:"is_drained,omitempty"`
	// Users counts pins.
	Users    int    `json:"users"`
	Requests uint64 `json:"requests"`
	Errors   Errors `json:"errors"`
}

// Member is a snapshot of one member.
type Member struct {
	Upstream string    `json:"upstream"`
	Identity string    `json:"identity"`
	State    string    `json:"state"`
	Since    time.Time `json:"since"`
	Weight   float64   `json:"weight"`
	Backup   bool      `json:"backup,omitempty"`
	Version  string    `json:"version,omitempty"`
	// Names has the DNS names that list it. With Kept, they do so only in an earlier answer.
	Names []string `json:"names,omitempty"`
	Kept  bool     `json:"kept,omitempty"`
	// Deadline is when its drain moves its users.
	Deadline time.Time `json:"deadline,omitzero"`
	// Share is the part of the keyspace that the member has now, with what it took over from others.
	Share float64 `json:"share"`
	// InFlight includes Streams.
	InFlight int `json:"in_flight"`
	Streams  int `json:"streams"`
	// Cap applies to the requests that are not streams. It is 0 if the bound is off or the member takes none.
	Cap int `json:"cap"`
	// Delay is 0 if no recent request was timed.
	Delay float64 `json:"delay_seconds"`
	Slow  bool    `json:"slow"`
	// Requests counts the tries that were sent to it, and Errors those of them that failed.
	Requests uint64 `json:"requests"`
	Errors   Errors `json:"errors"`
	// Pins counts this process's. FleetPins is nil unless a shared store has answered.
	Pins      int  `json:"pins"`
	FleetPins *int `json:"fleet_pins,omitempty"`
	// Awaits names the Caddys of the fleet that cannot use the member, and so keep new keys from it.
	Awaits []string `json:"awaits,omitempty"`
	// WaitedFor is set while it is away and hold has not run out. Waiting counts the requests that wait for it.
	WaitedFor bool `json:"waited_for,omitempty"`
	Waiting   int  `json:"waiting,omitempty"`
	// Prompts is nil for a ring without the prompt source.
	Prompts *Prompts `json:"prompts,omitempty"`
	// Probe is nil unless the backend fails the ring's own probe. Its state is then "unhealthy", or "drained".
	Probe *Probe `json:"probe,omitempty"`
	// Behind is nil unless the backend has missed broadcasts. Its state is then "unhealthy", or "drained".
	Behind *Behind `json:"behind,omitempty"`
}

// Behind describes a backend that has missed broadcasts.
type Behind struct {
	Since time.Time `json:"since"`
	// Broadcasts counts those that are kept for it.
	Broadcasts int `json:"broadcasts"`
	// NeedsEmptying is set if it cannot catch up by itself. An operator then has to empty it, and undrain it.
	NeedsEmptying bool `json:"needs_emptying,omitempty"`
}

// Probe is the verdict of the ring's probes on a backend.
type Probe struct {
	// Verdict is "silent" for a backend that gives no response, and "failing" for one that gives errors.
	Verdict string `json:"verdict"`
	// Status is that of the last response, or 0 if there was none.
	Status int       `json:"status,omitempty"`
	Since  time.Time `json:"since"`
}

// Errors counts failed tries by their kind.
type Errors struct {
	// Erred is a 5xx, or a response that lb_retry_match rejects. Cut got no response, and Refused no connection.
	Erred   uint64 `json:"erred"`
	Cut     uint64 `json:"cut"`
	Refused uint64 `json:"refused"`
}

// Total adds all kinds.
func (e Errors) Total() uint64 { return e.Erred + e.Cut + e.Refused }

// Prompts is what the prompt source knows of a member.
type Prompts struct {
	// Queued is what it has yet to read.
	Queued int64 `json:"queued_bytes"`
	// Sent counts all prompts so far, and Cached the part of them that it was expected to have cached.
	Sent   int64 `json:"sent_bytes"`
	Cached int64 `json:"cached_bytes"`
	// Models is the start of its list. Slots is 0 if it is not known, and Running counts its prompts in flight.
	Models  []string `json:"models,omitempty"`
	Slots   int      `json:"slots,omitempty"`
	Running int      `json:"running"`
}

// Queue is a snapshot of the prompts that wait for a slot. Waits counts those that have, and Waited adds their times.
type Queue struct {
	Waiting int     `json:"waiting"`
	Waits   uint64  `json:"waits"`
	Waited  float64 `json:"waited_seconds"`
	// Clients counts those with a prompt that waits or runs. The admin API does not show it.
	Clients int `json:"-"`
}

// Lingering is a member that has left the pool or fails active checks, and keeps its pins for now.
type Lingering struct {
	Upstream string    `json:"upstream"`
	Until    time.Time `json:"until"`
	Pins     int       `json:"pins"`
	InFlight int       `json:"in_flight"`
}

// Source counts the requests whose key one source has given.
type Source struct {
	Source   string `json:"source"`
	Requests uint64 `json:"requests"`
}

// OffRing reports whether the member's keys go to others.
func (m Member) OffRing() bool { return m.State == "unhealthy" || m.State == "drained" }

// Work counts the requests in flight that are not streams.
func (m Member) Work() int { return max(m.InFlight-m.Streams, 0) }

// AllPins counts the fleet's pins if they are known.
func (m Member) AllPins() int {
	if m.FleetPins == nil {
		return m.Pins
	}
	return max(m.Pins, *m.FleetPins)
}

// HotKey is a key that carries many of the requests.
type HotKey struct {
	KeyHash  string  `json:"key_hash"`
	Key      string  `json:"key,omitempty"`
	Share    float64 `json:"share"`
	InFlight int     `json:"in_flight"`
	// OverflowsFirst is set while it also keeps several requests in flight.
	OverflowsFirst bool `json:"overflows_first"`
}

// Requests counts each request once, by the outcome of its last attempt.
type Requests struct {
	Total   uint64 `json:"total"`
	Keyless uint64 `json:"keyless"`
	// OwnerShare is the part of the requests with a key that went where the key belongs.
	OwnerShare float64           `json:"owner_share"`
	Outcomes   map[string]uint64 `json:"outcomes"`
	// StayedPut is the part of the requests with a key that did not take a user away from their backend, and Moved
	// counts those that did, by outcome. A newcomer who is placed off the key's owner has not moved.
	StayedPut float64           `json:"stayed_put"`
	Moved     map[string]uint64 `json:"moved"`
	// UnreadBodies counts the requests whose body was not searched for a key, for want of memory or for its depth.
	UnreadBodies uint64 `json:"unread_bodies,omitempty"`
	// Copies counts those that broadcast and replicate have sent.
	Copies       uint64 `json:"copies,omitempty"`
	FailedCopies uint64 `json:"failed_copies,omitempty"`
}

// Pins is a snapshot of a ring's pins in this process.
type Pins struct {
	// SharedWith names the first of the rings that share one set of pins and drains, and is empty if the ring has its own.
	// Max, Expired and Dropped then hold for them all.
	SharedWith string  `json:"shared_with,omitempty"`
	Idle       float64 `json:"idle_seconds"`
	Max        int     `json:"max"`
	Hold       float64 `json:"hold_seconds,omitempty"`
	Linger     float64 `json:"linger_seconds,omitempty"`
	Strict     bool    `json:"strict,omitempty"`
	Fewest     bool    `json:"place_fewest,omitempty"`
	Live       int     `json:"live"`
	Made       uint64  `json:"made"`
	Learned    uint64  `json:"learned"`
	Moved      uint64  `json:"moved"`
	Expired    uint64  `json:"expired"`
	Dropped    uint64  `json:"dropped"`
	// Unreadable counts the answers that ring_learn could not search, because the backend compressed them.
	Unreadable uint64 `json:"unreadable"`
	Store      Store  `json:"store"`
}

// Store is a snapshot of where pins are kept.
type Store struct {
	Kind string `json:"kind"`
	// Error is empty while the store works.
	Error   string  `json:"error,omitempty"`
	Latency float64 `json:"latency_seconds"`
	// Peers names the other Caddys that share it.
	Peers []string `json:"peers,omitempty"`
	// Full is set while it has no room for new pins, and Refilling until every Caddy has given it the pins that it missed.
	Full      bool `json:"full,omitempty"`
	Refilling bool `json:"refilling,omitempty"`
	// Evicted counts the keys that the server has evicted while this Caddy was watching.
	Evicted uint64 `json:"evicted,omitempty"`
	// Warning says what about the server's settings loses pins, and how to mend it.
	Warning string `json:"warning,omitempty"`
}

// TransitionReasons lists the values of Transition.Reason.
var TransitionReasons = []string{"unhealthy", "recovered", "added", "removed", "drained", "undrained"}

// Transition is a member leaving or joining a ring.
type Transition struct {
	Time     time.Time `json:"time"`
	Pool     string    `json:"pool,omitempty"`
	Upstream string    `json:"upstream"`
	Identity string    `json:"identity,omitempty"`
	Joined   bool      `json:"joined"`
	Reason   string    `json:"reason"`
	Share    float64   `json:"share"`
	// Heirs gives the share that each member took from one that left. The smallest are summed as "others".
	Heirs map[string]float64 `json:"heirs,omitempty"`
}

// Move is a request that left its backend. It has a Cause if its pin has moved too.
type Move struct {
	Time    time.Time `json:"time"`
	From    string    `json:"from"`
	To      string    `json:"to"`
	Reason  string    `json:"reason"`
	Cause   string    `json:"cause,omitempty"`
	KeyHash string    `json:"key_hash"`
	Host    string    `json:"host,omitempty"`
	Client  string    `json:"client_ip,omitempty"`
}

// Readings is what metrics are made from.
type Readings struct {
	Ring string
	// Selections has every outcome.
	Selections, Transitions            map[string]uint64
	UnreadBodies, Copies, FailedCopies uint64
	// Moves counts the selections that took a user away from their backend.
	Moves uint64
	Pools []Pool
	Pins  *Pins
}

// Lookup says where a key belongs and where it would go now.
type Lookup struct {
	Ring    string `json:"ring"`
	Pool    string `json:"pool,omitempty"`
	KeyHash string `json:"key_hash"`
	Owner   string `json:"owner"`
	// Upstream is empty if no member is available.
	Upstream string   `json:"upstream"`
	Reason   string   `json:"reason"`
	Replicas []string `json:"replicas"`
	// Next has the members that follow the owner in the key's order of preference.
	Next []string `json:"next"`
	// Pin is the member that the key is pinned to, and PinLeft how long that lasts without a request.
	Pin     string  `json:"pin,omitempty"`
	PinLeft float64 `json:"pin_seconds_left,omitempty"`
	// Earlier is nil unless this Caddy remembers that the key's pin has left a member.
	Earlier *Departure `json:"earlier,omitempty"`
	Version string     `json:"version,omitempty"`
	// Unknown is set if this Caddy does not know the user, and says what that means.
	Unknown string `json:"unknown,omitempty"`
}

// Departure is a pin leaving a member.
type Departure struct {
	Upstream string    `json:"upstream"`
	Time     time.Time `json:"time"`
	Cause    string    `json:"cause"`
}
