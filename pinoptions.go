package consistentring

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser/cookie"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session/keeper"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

const (
	defaultIdle    = 30 * time.Minute
	browserIdle    = 24 * time.Hour
	defaultHold    = 10 * time.Second
	defaultMaxPins = 1_000_000
	mostPins       = 1_000_000_000
)

// Pin has the options for pins. A pin is Caddy's record of which backend has a
// key. It keeps the key there until that backend fails, leaves the pool or
// reaches the deadline of a drain.
type Pin struct {
	// How long Caddy keeps a pin after its key's last request. Make it as long as
	// your app's sessions can be idle. Default: 30m, or 24h with the `browser` source.
	// If you do not set it, the pin of an app's cookie also lasts as long as that cookie.
	Idle caddy.Duration `json:"idle,omitempty"`

	// The most pins that this Caddy holds for the ring. To make room, it first drops
	// those that are least likely to be missed. Default: 1,000,000.
	Max *int `json:"max,omitempty"`

	// Where Caddy keeps pins and drains. In `memory` they survive a reload, in a `file`
	// also a restart, and in `redis` several Caddys share them. Default: `file`.
	Store string `json:"store,omitempty"`

	// The folder of a `file` store. Default: `consistent_ring` in Caddy's data folder.
	Folder string `json:"folder,omitempty"`

	// The Redis or Valkey server of a `redis` store, as `redis://`, `redis+sentinel://`,
	// `redis+cluster://` or `unix://`. Write `rediss` for TLS. If the URL has a
	// password, give it as an `{env.*}` placeholder, because the admin API shows the config.
	URL string `json:"url,omitempty"`

	// The PEM file of the authority that signed the store's certificate. Default: the system's roots.
	TLSCA string `json:"tls_ca,omitempty"`

	// The PEM files of a client certificate and of its key, for a store that asks for one.
	TLSClient [2]string `json:"tls_client,omitzero"`

	// How long users wait for their backend when it is down, before they move to
	// another and lose their sessions. It counts from the start of the outage. It
	// also limits the wait for a shared store. With `"off"`, users move at once.
	// Default: 10s. At most 1h.
	Hold *caddy.Duration `json:"hold,omitempty"`

	// How long a backend keeps its users after it has left DNS or the config, or has
	// begun to fail active health checks. It gets no new users meanwhile. Default: `"off"`.
	Linger caddy.Duration `json:"linger,omitempty"`

	// Give users an error while their backend is down, and do not move them. Use it
	// if no other backend could serve the session, as with uploads on a local disk.
	Strict bool `json:"strict,omitempty"`

	// When users leave a backend that is drained or lingers. With `idle` they stay until
	// they are idle. With `page_load` they move at their next page, which suits an app
	// that keeps its logins in a database. Default: `idle`.
	Move string `json:"move,omitempty"`

	// Which backend gets a new user. With `ring`, hashing decides. With `fewest`, it is
	// the backend with the fewest pins for its weight, which fills a new backend
	// sooner. Default: `ring`.
	Place string `json:"place,omitempty"`
}

// UnmarshalJSON lets hold and linger be "off".
func (p *Pin) UnmarshalJSON(text []byte) error {
	type options Pin
	fields := struct {
		*options
		Hold   json.RawMessage `json:"hold"`
		Linger json.RawMessage `json:"linger"`
	}{options: (*options)(p)}
	if err := caddy.StrictUnmarshalJSON(text, &fields); err != nil {
		return err
	}
	hold, badHold := durationOrOff("hold", fields.Hold)
	linger, badLinger := durationOrOff("linger", fields.Linger)
	p.Linger = caddy.Duration(linger)
	if fields.Hold != nil && string(fields.Hold) != "null" {
		p.Hold = new(caddy.Duration(hold))
	}
	return cmp.Or(badHold, badLinger)
}

// sessionConfig returns nil for a ring without pins.
func (s *Selection) sessionConfig(sources []source.Source, replicas int) (*session.Config, error) {
	o := &keeper.Options{Idle: defaultIdle, Hold: defaultHold, Secret: s.Secret}
	p := cmp.Or(s.Pin, new(Pin))
	for _, source := range sources {
		if source.Source == "browser" && o.Cookie != "" {
			return nil, placement.Refuse("key", "browser is repeated; keep one")
		}
		if source.Source == "browser" {
			o.Idle, o.Cookie = browserIdle, cmp.Or(source.Name, cookie.NameFor(cmp.Or(strings.TrimSpace(s.Name), session.DefaultName)))
		}
	}
	if s.Secret != "" && o.Cookie == "" {
		return nil, placement.Refuse("secret", "signs the cookie of the browser source, which the ring does not have; add that, or remove secret")
	}
	if s.Pin == nil && !slices.ContainsFunc(sources, source.Source.IsSession) {
		return nil, nil
	}
	var err error
	switch {
	case len(s.Key) == 0:
		err = errors.New(`needs a key source, since pinning every URI is seldom meant; name one, as in "consistent_ring cookie session"`)
	case replicas > 1:
		err = errors.New("keeps a key on one backend, as does a session source, so it cannot go with replicas above 1; remove one of them")
	default:
		err = cmp.Or(p.applyRules(o), p.applyStore(&o.StoreOptions))
	}
	if err != nil {
		return nil, &placement.OptionError{Option: "pin", Err: err}
	}
	return &session.Config{Options: *o, MoveOnPageLoad: isWord(p.Move, "page_load"), CountsOnly: o.Cookie != ""}, nil
}

func (p *Pin) applyRules(o *keeper.Options) (err error) {
	place := strings.ToLower(strings.TrimSpace(p.Place))
	o.Idle = cmp.Or(time.Duration(p.Idle), o.Idle)
	o.IdleOnly = p.Idle != 0
	o.Linger = time.Duration(p.Linger)
	o.Strict = p.Strict
	o.Fewest = place == "fewest"
	if p.Hold != nil {
		o.Hold = time.Duration(*p.Hold)
	}
	switch {
	case o.Idle < time.Second:
		return fmt.Errorf("the idle time %s is out of range; use 1s or more, as in 30m", o.Idle)
	case o.Hold < 0 || o.Hold > time.Hour:
		return fmt.Errorf("hold: %s is out of range; use up to 1h, or off", o.Hold)
	case o.Linger < 0:
		return fmt.Errorf("linger: %s is out of range; use a duration like 1h, or off", o.Linger)
	case p.Move != "" && !isWord(p.Move, "idle") && !isWord(p.Move, "page_load"):
		return fmt.Errorf("move: %q is unknown; use idle or page_load", p.Move)
	case place != "" && place != "ring" && !o.Fewest:
		return fmt.Errorf("place: %q is unknown; use ring or fewest", p.Place)
	}
	o.Max, err = inRange("max", p.Max, defaultMaxPins, 1, mostPins)
	return err
}

func (p *Pin) applyStore(o *keeper.StoreOptions) error {
	o.Store = cmp.Or(strings.ToLower(strings.TrimSpace(p.Store)), "file")
	o.Folder = strings.TrimSpace(p.Folder)
	o.URL = strings.TrimSpace(p.URL)
	o.CA, o.Certificate, o.Key = p.TLSCA, p.TLSClient[0], p.TLSClient[1]
	switch {
	case o.Store != "memory" && o.Store != "file" && o.Store != "redis":
		// It is not repeated, since it may be a URL with a password.
		return errors.New("the store is unknown; use memory, file [<folder>] or redis <url>")
	case o.Folder != "" && o.Store != "file", o.URL+o.CA+o.Certificate+o.Key != "" && o.Store != "redis":
		return errors.New("a folder goes only with store file, and a url, tls_ca or tls_client only with store redis")
	case o.Store == "redis" && !strings.Contains(o.URL, "{"):
		return o.CheckURL()
	}
	return nil
}

// expandPin fills in what depends on the process that will use the pins.
func expandPin(o *keeper.Options) error {
	for _, text := range [...]*string{&o.Folder, &o.URL, &o.CA, &o.Certificate, &o.Key} {
		expanded, err := caddy.NewReplacer().ReplaceOrErr(*text, true, false)
		if err != nil {
			return placement.Refuse("pin", "store: %w; set it for the Caddy process", err)
		}
		*text = strings.TrimSpace(expanded)
	}
	// Any other secret is taken as it is, braces and all, as Caddy's cookie policy does.
	if strings.Contains(o.Secret, "{env.") || strings.Contains(o.Secret, "{file.") {
		var err error
		if o.Secret, err = caddy.NewReplacer().ReplaceOrErr(o.Secret, true, true); err != nil {
			return placement.Refuse("secret", "its placeholder is empty or unknown; set it for the Caddy process")
		}
	}
	if o.Store == "file" && o.Folder == "" {
		o.Folder = filepath.Join(caddy.AppDataDir(), "consistent_ring")
	}
	if o.Store == "redis" {
		if err := o.Check(); err != nil {
			return &placement.OptionError{Option: "pin", Err: err}
		}
	}
	return nil
}

// cookieOptions returns what the config says about the cookie of the browser source.
func (s *Selection) cookieOptions(sources []source.Source) (o cookie.Options, err error) {
	hasBrowser := slices.ContainsFunc(sources, func(s source.Source) bool { return s.Source == "browser" })
	for option, written := range map[string]bool{"cookie_domain": s.CookieDomain != "", "cookie_age": s.CookieAge != nil} {
		if written && !hasBrowser {
			return o, placement.Refuse(option, "is for the cookie of the browser source, which the ring does not have; add that, or remove %s", option)
		}
	}
	o.DefaultName = slices.ContainsFunc(sources, func(s source.Source) bool { return s.Source == "browser" && s.Name == "" })
	o.Domain = strings.TrimPrefix(strings.ToLower(strings.TrimSpace(s.CookieDomain)), ".")
	if (&http.Cookie{Name: "ring", Domain: o.Domain}).Valid() != nil {
		return o, placement.Refuse("cookie_domain", "%q is no domain; write one like example.com, with no scheme or port", s.CookieDomain)
	}
	o.Session = isWord(string(s.CookieAge), "session")
	if s.CookieAge == nil || o.Session {
		return o, nil
	}
	var age caddy.Duration
	if json.Unmarshal(s.CookieAge, &age) != nil || time.Duration(age) < time.Second {
		return o, placement.Refuse("cookie_age", "%s is not a duration of 1s or more; use one like 30d, or session", s.CookieAge)
	}
	o.Age = time.Duration(age)
	return o, nil
}

var errPinUsage = errors.New(`its block takes "hold <duration>|off", "linger <duration>|off", "strict", "move idle|page_load", "place ring|fewest", "max <n>", ` +
	`and "store memory", "store file [<folder>]" or "store redis <url>"`)

// unmarshal never repeats a store's arguments, which may hold a password.
func (p *Pin) unmarshal(d *caddyfile.Dispenser) error {
	if args := d.RemainingArgs(); len(args) > 0 {
		idle, err := caddy.ParseDuration(strings.ToLower(strings.TrimSpace(args[0])))
		if err != nil || idle <= 0 || len(args) > 1 {
			return d.Errf(`pin: takes only an idle time, as in "pin 30m"; its other options go in its block`)
		}
		p.Idle = caddy.Duration(idle)
	}
	seen := map[string]bool{}
	for nesting := d.Nesting(); d.NextBlock(nesting); {
		option, args := strings.ToLower(d.Val()), d.RemainingArgs()
		if seen[option] {
			return d.Errf("pin: %s %w", option, errRepeated)
		}
		seen[option] = true
		if err := p.setOption(option, args); err != nil {
			return d.Errf("pin: %w", err)
		}
		if err := p.unmarshalTLS(d, option); err != nil {
			return err
		}
	}
	return nil
}

func (p *Pin) setOption(option string, args []string) (err error) {
	switch {
	case option == "max" && len(args) == 1:
		if p.Max, err = parseInt(args[0]); err != nil {
			return fmt.Errorf("max: %w", err)
		}
	case (option == "hold" || option == "linger") && len(args) == 1:
		text, _ := json.Marshal(strings.ToLower(strings.TrimSpace(args[0])))
		duration, err := durationOrOff(option, text)
		if option == "hold" {
			p.Hold = new(caddy.Duration(duration))
		} else {
			p.Linger = caddy.Duration(duration)
		}
		return err
	case option == "strict" && len(args) == 0:
		p.Strict = true
	case option == "move" && len(args) == 1:
		p.Move = strings.ToLower(args[0])
	case option == "place" && len(args) == 1:
		p.Place = strings.ToLower(args[0])
	case option == "store" && len(args) == 1:
		p.Store = strings.ToLower(args[0])
	case option == "store" && len(args) == 2 && isWord(args[0], "file"):
		p.Store, p.Folder = "file", args[1]
	case option == "store" && len(args) == 2 && isWord(args[0], "redis"):
		p.Store, p.URL = "redis", args[1]
	default:
		return errPinUsage
	}
	return nil
}

func (p *Pin) unmarshalTLS(d *caddyfile.Dispenser, within string) error {
	for nesting := d.Nesting(); d.NextBlock(nesting); {
		option := strings.ToLower(d.Val())
		args := d.RemainingArgs()
		switch {
		case within == "store" && option == "tls_ca" && len(args) == 1 && p.TLSCA == "":
			p.TLSCA = args[0]
		case within == "store" && option == "tls_client" && len(args) == 2 && p.TLSClient[0] == "":
			p.TLSClient = [2]string(args)
		default:
			return d.Err(`pin: only "store redis" has a block, with "tls_ca <file>" and "tls_client <certificate file> <key file>" once each`)
		}
	}
	return nil
}
