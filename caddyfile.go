package consistentring

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/dustin/go-humanize"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/origin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// usages has the arguments of the options that take a fixed number of them.
var usages = map[string][]string{
	"name":           {"<ring name>"},
	"vnodes":         {"<n>"},
	"weight":         {"<upstream>", "<weight>"},
	"identity":       {"<upstream>", "<text>"},
	"slots":          {"<upstream>", "<n>"},
	"balance_factor": {"<factor>|off"},
	"headroom":       {"<n>|auto"},
	"max_body":       {"<size>"},
	"replicas":       {"<n>"},
	"slow_start":     {"<duration>|off"},
	"layout":         {"native|caddy|nginx|haproxy|varnish"},
	"probe":          {"off"},
	"log_keys":       {},
	"secret":         {"<text>"},
	"cookie_domain":  {"<domain>"},
	"cookie_age":     {"<duration>|session"},
}

// UnmarshalCaddyfile sets up the policy from Caddyfile tokens. Syntax:
//
//	lb_policy consistent_ring [<source>] {
//		key <source>
//		fallback <policy>
//		name <ring name>
//		vnodes <n>
//		weight <upstream> <weight>
//		identity <upstream> <text>
//		slots <upstream> <n>
//		backup <upstream>...
//		version <name> [<percent>%] <upstream>...
//		broadcast <method>...
//		replicate <method>...
//		balance_factor <factor>|off
//		headroom <n>|auto
//		replicas <n>
//		slow_start <duration>|off
//		layout native|caddy|nginx|haproxy|varnish
//		probe off
//		log_keys
//		max_body <size>
//		secret <text>
//		cookie_domain <domain>
//		cookie_age <duration>|session
//		pin [<idle>] {
//			hold <duration>|off
//			linger <duration>|off
//			strict
//			move idle|page_load
//			place ring|fewest
//			max <n>
//			store memory | file [<folder>] | redis <url> {
//				tls_ca <file>
//				tls_client <certificate file> <key file>
//			}
//		}
//	}
func (s *Selection) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	lines := origin.NewLines(d)
	if args := d.RemainingArgs(); len(args) > 0 {
		if err := s.addKey(args); err != nil {
			return d.Errf("key: %w", err)
		}
	}
	for d.NextBlock(0) {
		option := strings.ToLower(d.Val())
		if err := s.unmarshalOption(d, option, lines); err != nil {
			return err
		}
	}
	// Refusing here keeps a bad reload from reaching the running Caddy at all.
	if _, err := s.compile(); err != nil {
		return lines.Locate(err)
	}
	origin.Remember(s.digest(), lines)
	return nil
}

func (s *Selection) unmarshalOption(d *caddyfile.Dispenser, option string, lines origin.Lines) error {
	usage, fixedArgs := usages[option]
	if !fixedArgs && !slices.Contains([]string{"key", "fallback", "backup", "version", "broadcast", "replicate", "pin"}, option) {
		return d.Errf("unknown option %q; consistent_ring has key, fallback, name, vnodes, weight, identity, slots, backup, version, broadcast, replicate, "+
			"balance_factor, headroom, replicas, slow_start, layout, log_keys, max_body, secret, cookie_domain, cookie_age and pin; hold, linger, strict, move, place, max and store go in the block of pin", d.Val())
	}
	repeatable := !fixedArgs && option != "fallback" && option != "pin" || len(usage) == 2
	if !lines.Add(d, option, "") && !repeatable {
		return d.Errf("%s: %w", option, errRepeated)
	}
	switch option {
	case "fallback":
		return s.unmarshalFallback(d)
	case "pin":
		s.Pin = new(Pin)
		return s.Pin.unmarshal(d)
	}
	args := d.RemainingArgs()
	if d.NextBlock(d.Nesting()) {
		return d.Errf("%s: takes no block", option)
	}
	if fixedArgs && len(args) != len(usage) {
		return d.Errf("%s: wrong number of arguments; write %q", option, strings.TrimSpace(option+" "+strings.Join(usage, " ")))
	}
	if len(usage) == 2 {
		for _, address := range placement.Expand(args[0]) {
			if !lines.Add(d, option, address) {
				return d.Errf("%s %s: %w", option, address, errRepeated)
			}
		}
	}
	if err := s.setOption(option, args); err != nil {
		return d.Errf("%s: %w", option, err)
	}
	return nil
}

func (s *Selection) setOption(option string, args []string) (err error) {
	switch option {
	case "key":
		err = s.addKey(args)
	case "name":
		s.Name, err = cleanText(args[0])
	case "probe":
		s.Probe = strings.ToLower(strings.TrimSpace(args[0]))
		err = checkProbe(args[0])
	case "vnodes":
		s.VNodes, err = parseInt(args[0])
	case "headroom":
		if !isWord(args[0], "auto") {
			s.Headroom, err = parseInt(args[0])
		}
	case "backup":
		s.Backup = append(s.Backup, args...)
		if len(args) == 0 {
			err = errors.New(`needs an upstream, as in "backup standby:8080"`)
		}
	case "version":
		var v Version
		v, err = parseVersion(args)
		s.Version = append(s.Version, v)
	case "broadcast":
		s.Broadcast, err = appendMethods(s.Broadcast, args)
	case "replicate":
		s.Replicate, err = appendMethods(s.Replicate, args)
	case "max_body":
		s.MaxBody, err = parseSize(args[0])
	case "replicas":
		s.Replicas, err = parseInt(args[0])
	case "weight":
		if s.Weight == nil {
			s.Weight = map[string]float64{}
		}
		s.Weight[args[0]], err = parseFloat(args[1])
	case "identity":
		if s.Identity == nil {
			s.Identity = map[string]string{}
		}
		s.Identity[args[0]] = args[1]
	case "slots":
		err = s.addSlots(args[0], args[1])
	case "balance_factor":
		s.BalanceFactor, err = parseFactor(args[0])
	case "slow_start":
		s.SlowStart, err = json.Marshal(strings.ToLower(strings.TrimSpace(args[0])))
	case "layout":
		s.Layout = strings.ToLower(strings.TrimSpace(args[0]))
	case "secret":
		s.Secret = args[0]
		if s.Secret == "" {
			err = errors.New("is empty; give a long random text, or remove the line")
		}
	case "cookie_domain":
		s.CookieDomain, err = cleanText(args[0])
	case "cookie_age":
		s.CookieAge, err = json.Marshal(strings.ToLower(strings.TrimSpace(args[0])))
	case "log_keys":
		s.LogKeys = true
	}
	return err
}

func (s *Selection) addKey(args []string) error {
	if len(args) == 0 {
		return errors.New(`needs a source, as in "key header X-User"`)
	}
	source, err := source.Parse(args[0], args[1:])
	s.Key = append(s.Key, KeySource(source))
	return err
}

func (s *Selection) addSlots(upstream, text string) error {
	count, err := parseInt(text)
	if err != nil {
		return err
	}
	if s.Slots == nil {
		s.Slots = map[string]int{}
	}
	s.Slots[upstream] = *count
	return nil
}

func (s *Selection) unmarshalFallback(d *caddyfile.Dispenser) error {
	if !d.NextArg() {
		return d.Err(`fallback: needs a policy, as in "fallback least_conn"`)
	}
	name := strings.ToLower(d.Val())
	module, err := caddyfile.UnmarshalModule(d, "http.reverse_proxy.selection_policies."+name)
	if err != nil {
		return fmt.Errorf("fallback: %w", err)
	}
	if _, ok := module.(reverseproxy.Selector); !ok {
		return d.Errf("fallback: %s is not a selection policy", name)
	}
	s.FallbackRaw = caddyconfig.JSONModuleObject(module, "policy", name, nil)
	return nil
}

func appendMethods(methods, args []string) ([]string, error) {
	if len(args) == 0 {
		return nil, errors.New("needs a method, such as PURGE or PUT")
	}
	return append(methods, args...), nil
}

func parseSize(text string) (*int, error) {
	size, err := humanize.ParseBytes(strings.TrimSpace(text))
	if err != nil {
		return nil, fmt.Errorf("%q is not a size; write one like 8MiB", text)
	}
	return new(int(min(size, math.MaxInt32))), nil
}

func parseInt(text string) (*int, error) {
	n, err := strconv.Atoi(strings.TrimSpace(text))
	if errors.Is(err, strconv.ErrRange) {
		return nil, fmt.Errorf("%s is out of range; use a smaller number", text)
	} else if err != nil {
		return nil, fmt.Errorf("%q is not a whole number; use digits only", text)
	}
	return &n, nil
}

// parseFloat refuses NaN and Inf. JSON cannot hold them, and Caddy would silently use its random policy.
func parseFloat(text string) (float64, error) {
	n, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
	if err != nil || math.IsNaN(n) || math.IsInf(n, 0) {
		return 0, fmt.Errorf("%q is not a finite number; write one like 1.5", text)
	}
	return n, nil
}

func parseFactor(text string) (json.RawMessage, error) {
	if isWord(text, "off") {
		return json.Marshal("off")
	}
	factor, err := parseFloat(text)
	if err != nil {
		return nil, fmt.Errorf("%w, or off", err)
	}
	return json.Marshal(factor)
}

// digest is the same for a policy that was parsed and for the one loaded from its JSON.
func (s *Selection) digest() string {
	return string(caddyconfig.JSONModuleObject(s, "policy", "consistent_ring", nil))
}

const versionUsage = `write "version <name> [<percent>%] <upstream>..."`

func parseVersion(args []string) (v Version, err error) {
	if len(args) < 2 {
		return v, errors.New(versionUsage)
	}
	v.Name, v.Upstreams = args[0], args[1:]
	number, marked := strings.CutSuffix(strings.TrimSpace(args[1]), "%")
	percent, err := parseFloat(number)
	switch {
	case marked && err != nil:
		return v, err
	case marked:
		v.Percent, v.Upstreams = &percent, args[2:]
	case err == nil:
		return v, fmt.Errorf("the share %s lacks its sign; write %[1]s%%", number)
	}
	return v, nil
}
