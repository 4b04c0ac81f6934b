package consistentring

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/body"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser/cookie"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/copies"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

const (
	maxHeadroom = 1_000_000
	maxText     = 256

	// defaultMaxBody lies above what LLM APIs accept in one request.
	defaultMaxBody = body.Memory / 2
)

// options is a policy's options, checked and with their defaults.
type options struct {
	// definition lacks what only the proxy and the server can say.
	definition cluster.Definition
	sources    []source.Source
	// sessions is nil for a ring without pins.
	sessions *session.Config
	cookie   cookie.Options
	copies   copies.Methods
	slots    llm.Slots
}

// compile checks every option as far as that takes no pool, and fills in the defaults.
func (s *Selection) compile() (o options, err error) {
	d := &o.definition
	d.Name = strings.TrimSpace(s.Name)
	d.LogKeys = s.LogKeys
	if _, err := cleanText(s.Name); s.Name != "" && err != nil {
		return o, &placement.OptionError{Option: "name", Err: err}
	}
	if err := checkProbe(s.Probe); s.Probe != "" && err != nil {
		return o, &placement.OptionError{Option: "probe", Err: err}
	}
	if o.sources, err = s.sources(); err != nil {
		return o, err
	}
	if d.Rule, err = s.rule(); err != nil {
		return o, err
	}
	if d.Placement, err = s.placement(o.sources, d.Rule.Replicas); err != nil {
		return o, err
	}
	if _, err = inRange("max_body", s.MaxBody, 0, 1, body.Memory/2); err != nil {
		return o, err
	}
	if o.sessions, err = s.sessionConfig(o.sources, d.Rule.Replicas); err != nil {
		return o, err
	}
	if o.cookie, err = s.cookieOptions(o.sources); err != nil {
		return o, err
	}
	if o.copies, err = copies.ParseMethods(s.Broadcast, s.Replicate, o.sessions != nil); err != nil {
		return o, err
	}
	if o.slots, err = s.slots(o.sources); err != nil {
		return o, err
	}
	return o, d.Placement.Check()
}

func (s *Selection) slots(sources []source.Source) (llm.Slots, error) {
	if len(s.Slots) > 0 && indexOfSource(sources, "prompt") == source.NoSource {
		return nil, &placement.OptionError{Option: "slots", Err: llm.ErrSlotsNeedPrompt}
	}
	return byUpstream("slots", s.Slots, llm.CheckSlotCount)
}

// indexOfSource returns source.NoSource if the ring has no source of that kind.
func indexOfSource(sources []source.Source, kind string) int {
	return slices.IndexFunc(sources, func(s source.Source) bool { return s.Source == kind })
}

func checkProbe(text string) error {
	if !isWord(text, "off") {
		return fmt.Errorf(`%q is unknown; write "probe off", or set health_uri to choose what the probe asks for`, text)
	}
	return nil
}

// rule returns the options that decide when a request leaves its owner.
func (s *Selection) rule() (rule balance.Rule, err error) {
	rule = balance.DefaultRule()
	rule.AutoHeadroom = s.Headroom == nil
	if rule.Headroom, err = inRange("headroom", s.Headroom, rule.Headroom, 0, maxHeadroom); err != nil {
		return rule, err
	}
	if rule.Replicas, err = inRange("replicas", s.Replicas, 1, 1, ring.MaxMembers); err != nil {
		return rule, err
	}
	if rule.Factor, err = balanceFactor(s.BalanceFactor); err != nil {
		return rule, err
	}
	rule.SlowStart, err = durationOrOff("slow_start", s.SlowStart)
	return rule, err
}

// placement returns the options that decide which backend owns a key.
func (s *Selection) placement(sources []source.Source, replicas int) (spec placement.Spec, err error) {
	spec.Layout = cmp.Or(strings.ToLower(strings.TrimSpace(s.Layout)), "native")
	spec.Replicas = replicas
	for _, source := range sources {
		spec.Key = append(spec.Key, source.String())
	}
	if spec.VNodes, err = inRange("vnodes", s.VNodes, 0, 1, ring.MaxPoints); err != nil {
		return spec, err
	}
	if spec.Weight, err = byUpstream("weight", s.Weight, cleanWeight); err != nil {
		return spec, err
	}
	if spec.Identity, err = byUpstream("identity", s.Identity, cleanText); err != nil {
		return spec, err
	}
	if spec.Backup, err = backups(s.Backup); err != nil {
		return spec, err
	}
	spec.Versions, err = s.versions()
	return spec, err
}

func (s *Selection) sources() (sources []source.Source, err error) {
	if len(s.Key) == 0 {
		return []source.Source{{Source: "uri"}}, nil
	}
	for _, configured := range s.Key {
		clean, err := source.Source(configured).Clean()
		if err != nil {
			return nil, &placement.OptionError{Option: "key", Err: err}
		}
		if slices.ContainsFunc(sources, func(earlier source.Source) bool { return earlier.String() == clean.String() }) {
			return nil, placement.Refuse("key", "%q is repeated; keep one", clean)
		}
		sources = append(sources, clean)
	}
	return sources, nil
}

func inRange(option string, value *int, fallback, least, most int) (int, error) {
	if value == nil {
		return fallback, nil
	}
	if *value < least || *value > most {
		return 0, placement.Refuse(option, "%d is out of range; use %d to %d", *value, least, most)
	}
	return *value, nil
}

func isWord(text, word string) bool { return strings.EqualFold(strings.Trim(text, `" `), word) }

func balanceFactor(raw json.RawMessage) (float64, error) {
	factor := balance.DefaultRule().Factor
	switch {
	case isWord(string(raw), "off"):
		return 0, nil
	case raw != nil && json.Unmarshal(raw, &factor) != nil:
		return 0, placement.Refuse("balance_factor", "%s is not a number; use 1 to 10, or off", raw)
	case factor >= 100 && factor <= 1000:
		return 0, placement.Refuse("balance_factor", "%v is out of range; it is a ratio, not a percentage, so use %v", factor, factor/100)
	case factor < 1 || factor > 10:
		return 0, placement.Refuse("balance_factor", "%v is out of range; use 1 to 10, or off", factor)
	}
	return factor, nil
}

func durationOrOff(option string, raw json.RawMessage) (time.Duration, error) {
	var duration caddy.Duration
	if raw != nil && !isWord(string(raw), "off") && (json.Unmarshal(raw, &duration) != nil || duration < 0) {
		return 0, placement.Refuse(option, "%s is not a duration of 0 or more; use one like 30s, or off", raw)
	}
	return time.Duration(duration), nil
}

func cleanWeight(weight float64) (float64, error) {
	if !(weight >= 0) || math.IsInf(weight, 0) {
		return 0, fmt.Errorf("%v is out of range; use a finite number of 0 or more", weight)
	}
	return weight, nil
}

func cleanText(text string) (string, error) {
	text = strings.TrimSpace(text)
	if text == "" || len(text) > maxText {
		return "", fmt.Errorf("the text has %d bytes; use 1 to %d", len(text), maxText)
	}
	return text, nil
}

func (s *Selection) maxBody() int {
	if s.MaxBody == nil {
		return defaultMaxBody
	}
	return *s.MaxBody
}

func backups(typed []string) ([]string, error) {
	listed := map[string]float64{}
	for _, upstream := range typed {
		if _, repeated := listed[upstream]; repeated {
			return nil, &placement.OptionError{Option: "backup", Upstream: upstream, Err: errRepeated}
		}
		listed[upstream] = 0
	}
	addresses, err := byUpstream("backup", listed, cleanWeight)
	return slices.Sorted(maps.Keys(addresses)), err
}

var errRepeated = errors.New("is repeated; keep one")

// byUpstream keys an option's values by canonical address.
func byUpstream[V string | float64 | int](option string, typed map[string]V, clean func(V) (V, error)) (map[string]V, error) {
	values := make(map[string]V, len(typed))
	for _, upstream := range slices.Sorted(maps.Keys(typed)) {
		value, err := clean(typed[upstream])
		for _, address := range placement.Expand(upstream) {
			if _, repeated := values[address]; repeated {
				err = errRepeated
			}
			if err != nil {
				return nil, &placement.OptionError{Option: option, Upstream: address, Err: err}
			}
			values[address] = value
		}
		if len(values) > ring.MaxMembers {
			return nil, placement.Refuse(option, "is given for more than the %d backends that a ring can have; narrow the port range", ring.MaxMembers)
		}
	}
	return values, nil
}

var versionName = regexp.MustCompile(`^\w[\w.+-]{0,63}$`)

func (s *Selection) versions() (versions []placement.Version, err error) {
	for _, v := range s.Version {
		clean := placement.Version{Name: strings.ToLower(strings.TrimSpace(v.Name)), Percent: v.Percent}
		if !versionName.MatchString(clean.Name) {
			return nil, placement.Refuse("version", "%q cannot be a name; %s, with a name of up to 64 letters, digits, dots and dashes", v.Name, versionUsage)
		}
		for _, upstream := range v.Upstreams {
			clean.Upstreams = append(clean.Upstreams, placement.Expand(upstream)...)
		}
		if len(clean.Upstreams) == 0 || len(clean.Upstreams) > ring.MaxMembers {
			return nil, placement.Refuse("version", "%s needs 1 to %d upstreams; %s", clean.Name, ring.MaxMembers, versionUsage)
		}
		versions = append(versions, clean)
	}
	return versions, nil
}
