package consistentring

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/key"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/origin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// usages has the arguments of each option but key and fallback, whose number varies.
var usages = map[string][]string{
	"name":           {"<ring name>"},
	"vnodes":         {"<n>"},
	"weight":         {"<upstream>", "<weight>"},
	"identity":       {"<upstream>", "<text>"},
	"balance_factor": {"<factor>|off"},
	"headroom":       {"<n>"},
	"replicas":       {"<n>"},
	"slow_start":     {"<duration>|off"},
	"layout":         {"native|caddy|nginx|haproxy|varnish"},
	"log_keys":       {},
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
//		balance_factor <factor>|off
//		headroom <n>
//		replicas <n>
//		slow_start <duration>|off
//		layout native|caddy|nginx|haproxy|varnish
//		log_keys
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
	if _, _, err := s.compile(); err != nil {
		return lines.Locate(err)
	}
	origin.Remember(s.digest(), lines)
	return nil
}

func (s *Selection) unmarshalOption(d *caddyfile.Dispenser, option string, lines origin.Lines) error {
	usage, fixedArgs := usages[option]
	if !fixedArgs && option != "key" && option != "fallback" {
		return d.Errf("unknown option %q; consistent_ring has key, fallback, name, vnodes, weight, identity, "+
			"balance_factor, headroom, replicas, slow_start, layout and log_keys", d.Val())
	}
	if repeatable := option == "key" || len(usage) == 2; !lines.Add(d, option, "") && !repeatable {
		return d.Errf("%s: %w", option, errRepeated)
	}
	if option == "fallback" {
		return s.unmarshalFallback(d)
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
	case "vnodes":
		s.VNodes, err = parseInt(args[0])
	case "headroom":
		s.Headroom, err = parseInt(args[0])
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
	case "balance_factor":
		s.BalanceFactor, err = parseFactor(args[0])
	case "slow_start":
		s.SlowStart, err = json.Marshal(strings.ToLower(strings.TrimSpace(args[0])))
	case "layout":
		s.Layout = strings.ToLower(strings.TrimSpace(args[0]))
	case "log_keys":
		s.LogKeys = true
	}
	return err
}

func (s *Selection) addKey(args []string) error {
	if len(args) == 0 {
		return errors.New(`needs a source, as in "key header X-User"`)
	}
	source, err := key.Parse(args[0], args[1:])
	s.Key = append(s.Key, KeySource(source))
	return err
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
	if isOff(text) {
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
