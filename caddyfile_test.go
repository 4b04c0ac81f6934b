package consistentring_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	consistentring "github.com/caddyconsistentring/caddy-consistent-ring"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/selection"
)

func adapt(t *testing.T, text string) (string, error) {
	t.Helper()
	var s consistentring.Selection
	if err := s.UnmarshalCaddyfile(caddyfile.NewTestDispenser(text)); err != nil {
		return "", err
	}
	adapted, err := json.Marshal(&s)
	if err != nil {
		t.Fatal(err)
	}
	return string(adapted), nil
}

const everyOption = `consistent_ring cookie sid {
	key normalized_uri utm_* ref
	key {http.request.host}:{http.request.uri.path}
	fallback least_conn
	name users
	vnodes 100
	weight 10.0.0.1:8080 2.5
	identity 10.0.0.2:8080 "cache b"
	balance_factor off
	headroom 0
	replicas 2
	slow_start 30s
	layout varnish
	log_keys
}`

// The JSON is a stored format.
const everyOptionJSON = `{"key":[{"source":"cookie","name":"sid"},{"source":"normalized_uri","ignore":["utm_*","ref"]},` +
	`{"source":"template","text":"{http.request.host}:{http.request.uri.path}"}],"fallback":{"policy":"least_conn"},"name":"users","vnodes":100,` +
	`"weight":{"10.0.0.1:8080":2.5},"identity":{"10.0.0.2:8080":"cache b"},"balance_factor":"off","headroom":0,"replicas":2,` +
	`"slow_start":"30s","layout":"varnish","log_keys":true}`

func TestEveryOptionHasAJSONForm(t *testing.T) {
	sloppy := strings.NewReplacer("\n", " \r\n\r\n", "cookie", "Cookie", "vnodes", "VNodes", "off", "OFF", "varnish", "Varnish", "30s", "30S")
	for text, want := range map[string]string{everyOption: everyOptionJSON, sloppy.Replace(everyOption): everyOptionJSON, "consistent_ring": "{}"} {
		if got, err := adapt(t, text); got != want {
			t.Errorf("%q gave %s, %v", text, got, err)
		}
	}
	provision(t, selection.Case{Upstreams: 3, Options: everyOptionJSON[1 : len(everyOptionJSON)-1]})
}

func TestPinsBackupsAndBodiesHaveAJSONForm(t *testing.T) {
	const text = "consistent_ring JSON params.0.id {\nkey conversation\nheadroom Auto\nbackup 10.0.0.3:8080\nbackup 10.0.0.2:8080\nmax_body 1MiB\n" +
		"Pin 2H {\nMAX 10\nstore Memory\n}\n}"
	const want = `{"key":[{"source":"json","path":"params.0.id"},{"source":"conversation"}],"backup":["10.0.0.3:8080","10.0.0.2:8080"],` +
		`"max_body":1048576,"pin":{"idle":7200000000000,"max":10,"store":"memory"}}`
	if got, err := adapt(t, text); got != want {
		t.Errorf("got %s, %v", got, err)
	}
	provision(t, selection.Case{Upstreams: 3, Options: `"headroom": "auto", ` + want[1:len(want)-1]})
}

func TestVersionsCopiesAndTheCookieHaveAJSONForm(t *testing.T) {
	for text, want := range map[string]string{
		"browser {\nVersion Green 12.5% 10.0.0.1:8080\ncookie_domain .Example.com\ncookie_age Session\npin {\nMove Page_Load\n}\n}": `{"key":[{"source":"browser"}],` +
			`"pin":{"move":"page_load"},"version":[{"name":"Green","percent":12.5,"upstreams":["10.0.0.1:8080"]}],"cookie_domain":".Example.com","cookie_age":"session"}`,
		"{\nbroadcast purge BAN\nreplicate PUT\n}": `{"broadcast":["purge","BAN"],"replicate":["PUT"]}`,
	} {
		if got, err := adapt(t, "consistent_ring "+text); got != want {
			t.Errorf("got %s, %v", got, err)
		}
		provision(t, selection.Case{Upstreams: 3, Options: want[1 : len(want)-1]})
	}
}

func TestSessionOptionsHaveAJSONForm(t *testing.T) {
	const text = "consistent_ring Browser lb {\r\nkey TUS /files/\nkey path_regexp `^/r/(\\w{2})`\nkey form room\nkey MCP\nkey prompt\nSecret {env.PATH}\n" +
		"pin {\r\n\r\nHold OFF\nlinger 1H \nStrict\nplace Fewest\nstore redis rediss://a {\nTLS_CA ca.pem\ntls_client a.pem a.key\n}\n}\n}"
	const sources = `"key":[{"source":"browser","name":"lb"},{"source":"tus","prefix":"/files/"},{"source":"path_regexp","regexp":"^/r/(\\w{2})"},` +
		`{"source":"form","name":"room"},{"source":"mcp"},{"source":"prompt"}],`
	const want = `{` + sources + `"pin":{"store":"redis","url":"rediss://a","tls_ca":"ca.pem","tls_client":["a.pem","a.key"],` +
		`"hold":0,"linger":3600000000000,"strict":true,"place":"fewest"},"secret":"{env.PATH}"}`
	if got, err := adapt(t, text); got != want {
		t.Errorf("got %s, %v", got, err)
	}
	provision(t, selection.Case{Upstreams: 3, Options: sources + `"pin": {"store": "memory", "hold": "off", "linger": "1h"}`})
}

func TestAStoreURLIsNeverRepeated(t *testing.T) {
	for _, store := range []string{
		"redis://:s3cret@a", "redis http://:s3cret@a", "redis redis://:s3cret/@a", "redis redis://u:1/s3cret@a", "redis redis://:s3cret%@a", "redis redis://:s3cret@a more",
	} {
		_, err := adapt(t, "consistent_ring path {\npin {\nstore "+store+"\n}\n}")
		if err == nil {
			t.Errorf("store %s was accepted", store)
		} else if strings.Contains(err.Error(), "s3cret") {
			t.Errorf("the error for store %s shows the password: %v", store, err)
		}
	}
}

func TestBadCaddyfileOptions(t *testing.T) {
	// The last line of each is the one at fault.
	for options, want := range map[string]string{
		"nope":                           `unknown option "nope"`,
		"key":                            "key: needs a source",
		"key heder X":                    `key: unknown source "heder"`,
		"key header":                     "needs a name",
		"key header X-A X-B":             `unexpected "X-B"`,
		"key header X-User:":             "cannot be a header name",
		"key uri\nkey path\nkey URI":     `key: "uri" is repeated`,
		"fallback":                       "fallback: needs a policy",
		"fallback nope":                  "fallback: ",
		"fallback first\nfallback first": "fallback: is repeated",
		`name ""`:                        "name: the text has 0 bytes",
		"vnodes 0":                       "vnodes: 0 is out of range",
		"vnodes 1.5":                     "vnodes: \"1.5\" is not a whole number",
		"vnodes 99999999999999999999":    "vnodes: 99999999999999999999 is out of range",
		"vnodes 1 2":                     `write "vnodes <n>"`,
		"layout nginx\nvnodes 160":       "vnodes: layout nginx cannot honour",
		"weight a:1 -1":                  "weight a:1: -1 is out of range",
		"key prompt\nslots a:1 0":        "slots a:1: 0 is out of range",
		"key prompt\nslots a:1 1.5":      "not a whole number",
		"key prompt\nslots a:1":          `write "slots <upstream> <n>"`,
		"key prompt\nslots a:80 1\nslots HTTP://A 2": "slots a:80: is repeated",
		"slots a:1 2":                      `add "key prompt"`,
		"weight a:1 nan":                   "not a finite number",
		"weight a:1 1e300":                 "past the limit",
		"weight a:80 1\nweight HTTP://A 2": "weight a:80: is repeated",
		"layout haproxy\nidentity a:1 web": "identity a:1: ",
		"layout haproxy\nweight a:1 257":   "weight a:1: ",
		"balance_factor 0.9":               "use 1 to 10, or off",
		"balance_factor 150":               "use 1.5",
		"balance_factor -inf":              "not a finite number",
		"headroom -1":                      "headroom: -1 is out of range",
		"replicas 0":                       "replicas: 0 is out of range",
		"slow_start 30":                    "use one like 30s",
		"slow_start -1s":                   "slow_start",
		"layout envoy":                     `layout: "envoy" is unknown`,
		"pin":                              "pin: needs a key source",
		"key path\nreplicas 2\npin":        "replicas above 1",
		"key path\npin 30":                 `as in "pin 30m"`,
		"key path\npin 10ms":               "use 1s or more",
		"key browser\nreplicas 2\npin":     "replicas above 1",
		"key browser\nkey browser b":       "browser is repeated",
		"key browser a=b":                  "cannot be a cookie name",
		"key tus":                          `as in "tus /files/"`,
		"key path_regexp /rooms/":          "has no group",
		"key path_regexp (":                "Go's syntax",
		"key form":                         "needs a name",
		"secret s3cret":                    "which the ring does not have",
		"hold 10s":                         "go in the block of pin",
		"backup":                           "backup: needs an upstream",
		"backup a:80 HTTP://A":             "backup a:80: is repeated",
		"max_body much":                    "write one like 8MiB",
		"max_body 1GiB":                    "max_body: 1073741824 is out of range",
		"key json":                         "no path into a JSON body",
		"key json $.user":                  "no path into a JSON body",
		"key json params[0].id":            "json params.0.id",
		"version blue":                     "version <name>",
		"version blue 10 a:1":              "write 10%",
		"version blue ten% a:1":            "not a finite number",
		"version blue 10%":                 "blue needs 1 to",
		"version blue 101% a:1":            "blue has the share 101%",
		"version a:1 b:1":                  "cannot be a name",
		"broadcast":                        "needs a method",
		"broadcast PURGE,BAN":              "separate them by spaces",
		"replicate get":                    "GET writes nothing",
		"broadcast PUT\nreplicate put":     "PUT is also in broadcast",
		"key browser\nreplicate PUT":       "cannot go with pins",
		"cookie_age 1d":                    "which the ring does not have",
		"key browser\ncookie_age 30":       "use one like 30d",
		"key browser\ncookie_domain https://example.com": "no scheme or port",
		"log_keys yes": "log_keys: wrong number of arguments",
	} {
		line := "Testfile:" + string(rune('2'+strings.Count(options, "\n")))
		_, err := adapt(t, "consistent_ring {\n"+options+"\n}")
		if err == nil {
			t.Errorf("%q was accepted", options)
			continue
		}
		if !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, want %q", options, err, want)
		}
		if !strings.Contains(err.Error(), line) {
			t.Errorf("%q gave %v, want it at %s", options, err, line)
		}
	}
}

func TestBadJSONOptions(t *testing.T) {
	for options, want := range map[string]string{
		`"vnode": 1`:                  `unknown field "vnode"`,
		`"headroom": "lots"`:          "headroom",
		`"pin": {"hold": "soon"}`:     "hold: \"soon\" is not a duration",
		`"pin": {"hold": "2h"}`:       "use up to 1h",
		`"pin": {"linger": "-1s"}`:    "linger",
		`"pin": {"place": "least"}`:   "use ring or fewest",
		`"pin": {"tls_ca": "ca.pem"}`: "only with store redis",
		`"pin": {"store": "redis", "url": "rediss://a", "tls_ca": "missing.pem"}`: "tls_ca: open missing.pem",
		`"key": [{"source": "browser"}], "secret": "{env.RING_TEST_UNSET}"`:       "secret: its placeholder is empty",
		`"pin": {"max": 0}`:       "pin: max: 0 is out of range",
		`"pin": {"stor": "file"}`: `unknown field "stor"`,
		`"pin": {"store": "redis", "url": "{env.RING_NOT_SET}"}`:  "env.RING_NOT_SET",
		`"backup": ["10.0.0.1-2:80"]`:                             "no such upstream",
		`"backup": ["10.0.0.1:8080", "10.0.0.2:8080"]`:            "leave at least one out",
		`"key": [{"source": "browser"}], "pin": {"move": "soon"}`: "use idle or page_load",
		`"version": [{"name": "a", "percent": 60, "upstreams": ["10.0.0.1:8080"]}, {"name": "b", "percent": 41, "upstreams": ["10.0.0.2:8080"]}]`: "a, b add up to 101%",
		`"version": [{"name": "a", "upstreams": ["10.0.0.1:8080"]}, {"name": "b", "upstreams": ["10.0.0.1:8080"]}]`:                               "10.0.0.1:8080 is in both a and b",
		`"version": [{"name": "a", "upstreams": ["10.0.0.1:8080"]}], "identity": {"10.0.0.2:8080": "A"}`:                                          "also the identity of 10.0.0.2:8080",
		`"version": [{"name": "a", "upstreams": ["10.0.0.9:8080"]}]`:                                                                              "which is no upstream",
		`"vnodes": 0`:             "vnodes: 0 is out of range",
		`"vnodes": "many"`:        "vnodes",
		`"balance_factor": 125`:   "use 1.25",
		`"balance_factor": 0`:     "balance_factor",
		`"balance_factor": "NaN"`: "balance_factor",
		`"slow_start": true`:      "slow_start",
		`"key": [{"source": "prompt"}], "slots": {"elsewhere:80": 2}`: "slots elsewhere:80: no such upstream",
		`"weight": {"elsewhere:80": 2}`:                               "weight elsewhere:80: no such upstream",
		`"key": [{"source": "cookie"}]`:                               "key: source cookie needs a name",
		`"fallback": {"policy": "nope"}`:                              "fallback",
	} {
		if _, err := (selection.Case{Upstreams: 2, Options: options}).Provision(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v, want %q", options, err, want)
		}
	}
}
