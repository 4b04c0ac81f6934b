package consistentring

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
)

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
